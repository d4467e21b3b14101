"""`make bench`: d2ext and its peers do the same work, in turns.

The driver prepares the inputs, and directs two workers: `ours` in d2ext's environment, and `peers`
in theirs. Both import `task`, `worker` and `calibration`, which therefore do not import d2ext.
"""
