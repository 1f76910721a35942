"""Handing a result over: its checked file, what that gains and loses, and the page that a team judges it by."""

from .cascades import PartFormat, ship_cascade
from .comparing import report_comparison
from .pruned import ship_pruned
from .searches import Baseline, Finalist, ship_search
from .shipper import FileMeasurement, Shipper, ShippingSpec, int8_calibration, on_main_alone
