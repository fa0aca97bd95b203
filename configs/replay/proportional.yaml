eps: ${suggested:1e-5}
clip: ${suggested:null}
