"""The first training of a reward model (RM): its recipe, the check of the result, and the commands of verify_rm.py."""
