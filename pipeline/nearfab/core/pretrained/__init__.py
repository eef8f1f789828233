"""Backbones: networks that were trained on many photos, whose first layers suit other tasks."""

from nearfab.core.pretrained.backbone import Backbone, load_backbone
from nearfab.core.pretrained.source import DEFAULT_BACKBONE, Refused, Unreachable

__all__ = ["DEFAULT_BACKBONE", "Backbone", "Refused", "Unreachable", "load_backbone"]
