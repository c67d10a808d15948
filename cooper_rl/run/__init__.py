"""One training run: preparing it, checking it, logging it, evaluating it and resuming it."""
