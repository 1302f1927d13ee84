"""One module per kind of input, named after it. Each has two functions.

`find(root, options)` lists the episodes of each split as `Handle`s, and reads little.
`read(handle)` runs in a worker and yields the episode's `(key, value)` pairs. A costly value comes
as a function, which is called at once unless the key is dropped. A video is an iterator of frames.
"""
