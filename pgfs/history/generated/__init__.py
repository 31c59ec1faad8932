"""Tells generated files from sources, for everything that shows changes to people or to models.

A path is generated if it is in `.git`, if git ignores it, or if it is an editor's temporary file. A file that git
tracks never is. This decides only how a change is shown. It never decides what is stored, merged or taken back.
"""
