"""Times torch.cdist with topk on the shapes that gpu_check.cc times, if PyTorch is here and sees a GPU."""

import importlib.util
import statistics
import time

# Name: events, points in each, dimensions, k. Brute force does not care how the points lie.
_SHAPES = {
    "100,000 points, D=4, k=40": (1, 100_000, 4, 40),
    "100,000 points, D=6, k=64": (1, 100_000, 6, 64),
    "64 events of 1,500, D=4, k=40": (64, 1500, 4, 40),
    "64 events of 2,100, D=4, k=40": (64, 2100, 4, 40),
}
_QUERIES_AT_ONCE = 4096


def main() -> None:
    if importlib.util.find_spec("torch") is None:
        print("\nPyTorch is not installed, so there is no comparison with it.")
        return
    import torch

    if not torch.cuda.is_available():
        print("\nPyTorch sees no GPU, so there is no comparison with it.")
        return
    print("\n| input | torch.cdist and topk |\n| --- | --: |")
    for name, (*shape, k) in _SHAPES.items():
        points = torch.rand(shape, device="cuda")
        seconds = []
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for queries in points.split(_QUERIES_AT_ONCE, dim=1):
                torch.cdist(queries, points).topk(k, largest=False)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        print(f"| {name} | {statistics.median(seconds) * 1000:.3f} ms |")


if __name__ == "__main__":
    main()
