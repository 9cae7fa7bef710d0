# @package _global_
backend: te
