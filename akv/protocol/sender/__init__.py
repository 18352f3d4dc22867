"""The side that offers pages, and writes them into the memory that a receiver grants.

`sessions` passes on each receiver's messages. `sends` matches claims with sends, counting them in
`receivers`, and `offers` says what is ready. Each grant that passes `validation` becomes a write,
and `writes` holds its memory until it is safe.
"""
