from labkit.api.watch import watch
