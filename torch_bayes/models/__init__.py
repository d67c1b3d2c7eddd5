"""Users' models: parameters by name, wrappers, kinds of layer, and private replicas."""
