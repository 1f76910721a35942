"""Handing a result over: its checked file, what that gains and loses, and the page that a team judges it by."""

from .comparing import report_comparison
from .pruned import ship_pruned
from .report import Point
from .shipper import Shipment, Shipper, ShippingSpec, int8_calibration, on_main_alone
