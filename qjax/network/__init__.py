"""The one description of a frozen network, and its execution."""

from qjax.network.execution import execute
from qjax.network.graph import Node, Tensor, needed
from qjax.network.network import Network
from qjax.network.signature import Signature

__all__ = ["Network", "Node", "Signature", "Tensor", "execute", "needed"]
