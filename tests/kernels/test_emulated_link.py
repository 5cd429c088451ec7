import torch

from benchmarks.emulated_link import IN, OUT, EmulatedLink


def test_an_emulated_link_books_what_crosses_while_it_is_on(launcher):
    link, counter = EmulatedLink(launcher, 1e9), torch.zeros(1, dtype=torch.int64, device=launcher.device)
    for on in False, True:
        link.switch(on)
        with link.carrying("copies", IN, 1001, 300), link.carrying("fetches", IN, 0, 10, counter):
            counter += 3
        with link.carrying("replies", OUT, 5):
            pass
    assert link.bytes_in == 1001 * 300 + 3 * 10
