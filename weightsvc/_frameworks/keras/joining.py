from weightsvc._frameworks.keras.event_batches import JoinedRun as JoinedRun
