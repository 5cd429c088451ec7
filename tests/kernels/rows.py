from dataclasses import replace

import torch

from headrace.kernels.operands import Rows, Span


def step_rows(runs, device):
    """A decode step of runs given as (slot, first position, rows)."""
    pairs = [(slot, start + row) for slot, start, count in runs for row in range(count)]
    return Rows(*(torch.tensor(column, dtype=torch.int32, device=device) for column in zip(*pairs, strict=True)))


def prompt_rows(slot, start, count, device):
    return replace(step_rows([(slot, start, count)], device), span=Span(slot, start))
