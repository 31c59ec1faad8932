"""Reads trees and compares them. Nothing here changes a branch.

- tree_reader.py lists and reads one tree.
- diff.py compares two trees for display, with compared_files.py, content_equality.py and authors.py.
- changed_subtrees.py and nodes.py load the differing parts of several trees, for merges and other edits.
- line_diff.py compares texts, and watcher_events.py turns a change of tree into inotify events.
- thinned_files.py finds the files whose content gc has removed.
"""
