# @package _global_
backend: torchao
