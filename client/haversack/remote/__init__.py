"""Talking to a server, either from this process or, for a training job, through its courier.

A command or a `Client` calls the server directly. A job hands its calls to a small process of its
own, the **courier**, so that gRPC's threads stay out of the job and no server can slow it:

    job --errand--> courier --gRPC--> server
        <--answer--

client           the public `Client`
connection       one call, and one checked reply or one error
channel          gRPC's channel, and its options
credentials      certificates and tokens
courier          the job's side of the process that makes its calls
courier_process  that process
errands          the messages between the two
adoption         hides the courier from a job that is process 1
sigterm          how the courier learns that this signal has ended the job
"""
