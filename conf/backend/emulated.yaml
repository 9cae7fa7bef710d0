# @package _global_
backend: emulated
