"""What a choice of saved tensors will really hold.

halves        runs both halves on fake tensors, as the back end will schedule them
meter         counts the memory meanwhile
surroundings  watches a running job for what defeats a plan
"""
