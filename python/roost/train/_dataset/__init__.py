"""Turns what `--data` names into files of tokens. It runs in the controller, without torch.

`files` finds the files. Their names give their `formats` and `splits`, unless a dataset's own
`manifests` do. The `readers` yield their documents, `encoding` runs those through one of the
`tokenizers`, and the `cache` keeps the result. `prepare` does that for both splits of a run.
`legacy` has the rules under which runs of the first release read their data.
"""
