"""A frozen network: its graph, its execution and its derivatives."""

from qjax.network.execution import execute
from qjax.network.graph import Node, Tensor, needed
from qjax.network.network import Network
from qjax.network.signature import Signature

__all__ = ["Network", "Node", "Signature", "Tensor", "execute", "needed"]
