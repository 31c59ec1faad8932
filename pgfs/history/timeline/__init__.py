"""The timeline: a branch's history as pages of events, at a cost that does not grow with the history's length.

A *burst* is one actor's work outside steps and edits, up to a pause. An event's *fate* says whether it is still in
effect. An *era* is a part of the history in which the clock was never set back. A *tally* is a stored summary of 512
versions, which saves reading their operations. pages.py runs the stages:

1. Read the branch's segments and eras (branch_segments.py).
2. Fetch the newest steps, savepoints, edits, rollbacks and forks (recorded_events.py).
3. Group the other operations of that period into bursts (bursts.py).
4. Summarise each event's changes to files (file_changes.py).
5. Work out each event's fate (in_effect.py).
"""
