"""Many agents at once: groups of seeds, populations, comparisons and searches."""
