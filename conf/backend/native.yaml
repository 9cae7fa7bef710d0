# @package _global_
backend: native
