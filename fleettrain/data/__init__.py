"""Readers, and the sharding and batching of any data."""

from typing import TYPE_CHECKING

from fleettrain.core.ragged import Ragged as Ragged
from fleettrain.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from fleettrain.data.clicks.criteo import Criteo as Criteo
    from fleettrain.data.clicks.multislot import MultiSlot as MultiSlot
    from fleettrain.data.clicks.slot_text import SlotText as SlotText
    from fleettrain.data.images.folder import ImageFolder as ImageFolder
    from fleettrain.data.images.listing import ImageList as ImageList
    from fleettrain.data.plan import Reader as Reader
    from fleettrain.data.tables.inputs import to_inputs as to_inputs
    from fleettrain.data.tables.tabular import Tabular as Tabular
    from fleettrain.data.tables.texts import Texts as Texts

_MODULES = {
    "Criteo": "clicks.criteo",
    "ImageFolder": "images.folder",
    "ImageList": "images.listing",
    "MultiSlot": "clicks.multislot",
    "Reader": "plan",
    "SlotText": "clicks.slot_text",
    "Tabular": "tables.tabular",
    "to_inputs": "tables.inputs",
    "Texts": "tables.texts",
}
__all__ = ["Ragged"]
__all__ += _MODULES
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
