"""The samplers' moves in compiled code, for a chain on one core.

Each has a twin in torch, which defines it, and a test that ties the two together step by step.
``loss`` is the pair of a C function ``loss(workspace, position, grad)`` and that workspace.
"""
