"""The kernel's numbers for inodes. A node has its inode's number, unless a swap gave it to another inode."""

from pgfs.vfs.recovery_log import RecoveryLog, Table


class Nodes:
    """An open file and its cached pages belong to a node. So an exchange takes them along to the other inode."""

    def __init__(self, recovery: RecoveryLog) -> None:
        self._nodes: Table[int] = recovery.table("nodes", int)
        self._inodes = {node: inode for inode, node in self._nodes.items()}

    def inode(self, node: int) -> int:
        return self._inodes.get(node, node)

    def node(self, inode: int) -> int:
        return self._nodes.get(inode, inode)

    def exchange(self, one: int, other: int) -> None:
        self._nodes[one], self._nodes[other] = self.node(other), self.node(one)
        self._inodes[self._nodes[one]], self._inodes[self._nodes[other]] = one, other
        self._nodes.touched.update((one, other))
