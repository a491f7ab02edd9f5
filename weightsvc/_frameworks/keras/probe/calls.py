from weightsvc._frameworks.keras.probe.replay import arrays_in as arrays_in
from weightsvc._frameworks.keras.probe.replay import calls_replaced as calls_replaced
