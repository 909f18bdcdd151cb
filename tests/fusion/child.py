"""Programs for the tests that need a process of their own: `python child.py NAME`."""

import multiprocessing
import sys
import warnings

import torch

import safeops as so


class Roots(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return fused_root(2**17)


def fused_root(size=8):
    value = so.safe_sqrt(torch.full((size,), 4.0, requires_grad=True))
    assert value.grad_fn.backend.__name__.endswith("fused")
    assert value.unique().tolist() == [2]
    return value.detach()


def root():
    with warnings.catch_warnings(record=True) as caught:
        fused_root()
    warned = any("TORCHINDUCTOR_CACHE_DIR" in str(warning.message) for warning in caught)
    hit = "safeops._engine.fusion.compiler" not in sys.modules
    print(("from the cache" if hit else "compiled") + ", with a warning" * warned)


def loader():
    torch.set_num_threads(2)
    fused_root(2**17)
    for method in multiprocessing.get_all_start_methods()[:2]:
        batches = torch.utils.data.DataLoader(
            Roots(), num_workers=1, multiprocessing_context=method, timeout=200
        )
        print(method, sum(len(batch) for batch in batches))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
