"""The plug-in for lmms-eval, which imports this on every start. It is apart so that nothing else loads."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("crg", simple_class_path="crg_kernels_lmms.model.GatedModel")
