apiVersion: v2
name: nibble
description: An inference server for quantized language models, with one replica for each GPU
version: 0.1.0
appVersion: 0.1.0
