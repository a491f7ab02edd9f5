"""The main job on a real trained model: push, serve, slice, restore by scope, and run."""

import h5py
import numpy as np

import weightsvc
from tests.servers import run_cli, serve_in_process
from tests.shared_data import shared_path


def test_a_trained_hgcalml_layer(registry_path):
    [model] = shared_path("checkpoints/hgcalml-gravnet").glob("*.h5")
    with np.load(shared_path("knn/gravnet_dec13.npz")) as arrays:
        case = dict(arrays)
    with h5py.File(model) as file:
        kernel = file["model_weights/ragged_grav_net/ragged_grav_net/3/kernel:0"][...]

    with serve_in_process(registry_path) as server:
        run_cli("push", model, f"{server.url}/dec13:prod")
        path = "/v1/models/dec13/versions/prod/variables/ragged_grav_net/3/kernel?slice=10:20,:4&format=json"
        assert server.get(path).json()["values"] == kernel[10:20, :4].tolist()

        layer = weightsvc.layers.GravNet(67, 7, 128, 64)
        layer([case["x"], case["row_splits"]])
        scopes = {
            "features": "ragged_grav_net/1",
            "coordinates": "ragged_grav_net/2",
            "output": "ragged_grav_net/3",
        }
        weightsvc.restore(layer, f"{server.url}/dec13:prod", scopes)

    assert weightsvc.ops.backend("CPU") != "tensorflow"
    np.testing.assert_allclose(layer([case["x"], case["row_splits"]]), case["out"], rtol=1e-4, atol=1e-4)
