"""Which heads, neurons or layers make an answer, for any task with pairs of prompts."""
