"""Scheduler, step planning, runner, CUDA graphs and sampler: token ids in, token ids out."""
