"""Texts are split into words or pieces, and those are given pretrained vectors."""
