"""How much memory torch's CPU allocator hands out while some code runs."""

import itertools

import torch


def allocated(function):
    """`function()`, the most bytes that it held at once, and the bytes that it left held."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        result = function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    held = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return result, max(held), held[-1]
