"""How `passes/head.py` understands a loss, however it is spelled.

`reader.py` works out each value that follows a head as a linear form (`forms.py`), with what
`inputs.py` knows of constants and labels. `call.py` computes those forms without the logits.
"""
