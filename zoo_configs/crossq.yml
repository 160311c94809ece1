# sb3-contrib's CrossQ. Settings that an entry leaves out keep its defaults.

default:
  normalize: true
