"""Reading runs: the metrics of a step, plots, comparisons, and what a hack consists of."""
