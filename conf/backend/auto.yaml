# @package _global_
backend: auto
