# sb3-contrib's TQC. Settings that an entry leaves out keep its defaults.

default:
  normalize: true
