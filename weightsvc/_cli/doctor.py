import platform

import typer

from weightsvc._base.environment import installed_version
from weightsvc._cli.options import JsonOption, RegistryOption
from weightsvc._cli.output import print_json, print_table, say
from weightsvc._cli.tensorflow import import_tensorflow_quietly


def doctor(registry: RegistryOption = None, as_json: JsonOption = False) -> None:
    """Show versions, devices and back ends, and check the KNN ops' values and gradients on each device."""
    import_tensorflow_quietly()
    import keras
    import numpy
    import tensorflow

    from weightsvc._gnn.check_op.doctor import examine_devices
    from weightsvc._sources import default_location

    facts = {
        "weightsvc": installed_version(),
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (tensorflow, keras, numpy)},
        "system": f"{platform.system()} {platform.machine()}",
        "registry": default_location(),
    }
    devices = list(examine_devices())
    healthy = not any(fault for device in devices for fault in device.faults.values())
    if as_json:
        print_json({**facts, "devices": devices, "ok": healthy})
    else:
        say("".join(f"{name:<12}{value}\n" for name, value in facts.items()))
        rows = [
            (device.device, device.backend, op, "FAILED" if fault else "ok")
            for device in devices
            for op, fault in device.faults.items()
        ]
        print_table(("DEVICE", "BACK END", "OP", "VALUES AND GRADIENTS"), rows)
        for device in devices:
            for remark in filter(None, (device.fallback, *device.faults.values())):
                say(f"\n{device.device}: {remark}")
    raise typer.Exit(0 if healthy else 1)
