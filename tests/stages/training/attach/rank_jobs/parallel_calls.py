def call(name, *args):
    import parallel_jobs

    return getattr(parallel_jobs, name)(*args)
