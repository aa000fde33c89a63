"""The driver behind `supervise(team)`.

| file | job |
|---|---|
| `_team`, `_team_run`, `_turn` | the supervised team, one run of it, and one participant's turn |
| `_scope` | whose work the running code is, and whether it may start a call. Read this first |
| `_internals` | AutoGen's private parts, through which a run takes over the team's turns |
| `_discovery`, `_patches`, `_meters` | find the clients and tools, and wrap them while a run lasts |
| `_usage`, `_steering`, `_answers` | count each call once, add notes to it, and get a wrap-up's answer |
| `_cancelling`, `_drafts`, `_mending` | cut a turn, keep its text, and leave its agents able to go on |
"""
