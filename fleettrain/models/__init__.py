"""Ready models, each with its own loss, metrics and optimizer."""

from typing import TYPE_CHECKING

from fleettrain.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from fleettrain.models.bert.model import Bert as Bert
    from fleettrain.models.ctr.din import DIN as DIN
    from fleettrain.models.ctr.mmoe import MMoE as MMoE
    from fleettrain.models.ctr.networks import DCN as DCN
    from fleettrain.models.ctr.networks import DeepFM as DeepFM
    from fleettrain.models.ctr.networks import MultiSlotCTR as MultiSlotCTR
    from fleettrain.models.ctr.networks import WideDeep as WideDeep
    from fleettrain.models.ctr.two_tower import TwoTower as TwoTower
    from fleettrain.models.embedding import SparseEmbedding as SparseEmbedding
    from fleettrain.models.slots import SlotEmbedding as SlotEmbedding
    from fleettrain.models.vision import VGG16 as VGG16
    from fleettrain.models.vision import ResNet50 as ResNet50
    from fleettrain.models.word2vec import Word2Vec as Word2Vec

_MODULES = {
    "Bert": "bert.model",
    "DCN": "ctr.networks",
    "DIN": "ctr.din",
    "DeepFM": "ctr.networks",
    "MMoE": "ctr.mmoe",
    "MultiSlotCTR": "ctr.networks",
    "ResNet50": "vision",
    "SlotEmbedding": "slots",
    "SparseEmbedding": "embedding",
    "TwoTower": "ctr.two_tower",
    "VGG16": "vision",
    "WideDeep": "ctr.networks",
    "Word2Vec": "word2vec",
}
__all__ = list(_MODULES)
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
