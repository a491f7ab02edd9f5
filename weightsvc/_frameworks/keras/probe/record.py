from weightsvc._frameworks.keras.probe.replay import record_batch as record_batch
