from weightsvc._frameworks.keras.event_batches import COUNT as COUNT
from weightsvc._frameworks.keras.event_batches import PLAIN as PLAIN
from weightsvc._frameworks.keras.event_batches import ROW_SPLITS as ROW_SPLITS
from weightsvc._frameworks.keras.event_batches import Meaning as Meaning
from weightsvc._frameworks.keras.event_batches import indices_into as indices_into
from weightsvc._frameworks.keras.event_batches import same_as as same_as
