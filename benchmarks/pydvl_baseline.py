"""pyDVL's side of valuation.py: pydvl_baseline.py TASK.npz RESULTS.npz.

It runs in an environment of its own, because pyDVL needs NumPy 1.
"""

import sys
import time

import joblib
import numpy as np
import torch
from pydvl.influence.torch.base import TorchBatch, TorchGradientProvider
from pydvl.influence.torch.operator import CgOperator, HessianOperator
from pydvl.valuation import Dataset, KNNShapleyValuation
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


def compute_knn_shapley(task):
    model = KNeighborsClassifier(int(task["neighbour_count"]))
    valuation = KNNShapleyValuation(
        model, Dataset(task["validation_x"], task["validation_y"]), progress=False
    )
    with joblib.parallel_config(n_jobs=joblib.cpu_count()):
        result = valuation.fit(Dataset(task["x"], task["y"])).result
    return result.values[np.argsort(result.indices)]


def compute_influence(task):
    """Its fastest form: one solve for the summed validation gradient, on one batch of all rows."""
    x, y, validation_x, validation_y, kernel = (
        torch.from_numpy(task[name])
        for name in ("x", "y", "validation_x", "validation_y", "kernel")
    )
    model = torch.nn.Linear(*kernel.shape[::-1], bias=False)
    model.weight.data = kernel
    (gradient,) = torch.autograd.grad(
        cross_entropy(model(validation_x), validation_y), model.weight
    )
    # Its losses are means over the rows, and ours are sums over the classes.
    batches = DataLoader(TensorDataset(x[None], y[None]), batch_size=None)
    hessian = HessianOperator(model, cross_entropy, batches)
    solver = CgOperator(hessian, float(task["l2"]) / len(kernel), rtol=1e-3, atol=0, maxiter=50)
    solution = solver.apply(gradient.reshape(1, -1))
    provider = TorchGradientProvider(model, cross_entropy, restrict_to={"weight": kernel})
    return provider.jacobian_prod(TorchBatch(x, y), solution).detach().numpy().ravel()


def main():
    task, results = dict(np.load(sys.argv[1])), {}
    for function, repeats in ((compute_knn_shapley, 1), (compute_influence, 3)):
        name, seconds = function.__name__.removeprefix("compute_"), []
        for _ in range(repeats):
            start_time = time.perf_counter()
            results[name] = function(task)
            seconds.append(time.perf_counter() - start_time)
        results[f"{name}_seconds"] = min(seconds)
    np.savez(sys.argv[2], **results)


if __name__ == "__main__":
    main()
