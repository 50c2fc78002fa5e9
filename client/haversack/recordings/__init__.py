"""The files of docs/recordings.md. Nothing here needs torch.

documents  writes a file whole, and reads it against a schema
recording  one graph's problems and plan, and their file
recorded   plans a recorded graph
forms      which of a graph's rewrites to plan
steps      the file of a job's profile
"""
