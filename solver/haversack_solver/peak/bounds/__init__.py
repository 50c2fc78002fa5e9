"""Proves what no plan can beat, and suggests plans on the way. All in integers.

relaxation  a simpler problem that every plan solves, and its minimum cut at given prices
units       its numbers
flow        maximum flow
cuts        the three together
mixture     the cheapest blend of the cuts so far, whose dual gives the next prices
pricing     the loop round those
branching   a higher bound, by cases
"""
