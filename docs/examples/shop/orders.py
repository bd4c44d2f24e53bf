"""What the service and the billing workers agree on."""

import dataclasses
import os
from pathlib import Path

import kvlog

HOME = Path(os.environ.get("SHOP_HOME", "shop-data"))
LOCATION = os.environ.get("SHOP_LOCATION", str(HOME / "logs"))
PARTITIONS = 8  # both sides give it, so either may start first


@dataclasses.dataclass
class Order:
    customer: str
    cents: int


CODEC = kvlog.JsonCodec(Order)
