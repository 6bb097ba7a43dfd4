from labkit.api.doctor import Checkup, Item, doctor
