from weightsvc._frameworks.keras.probe.replay import state_kept as state_kept
